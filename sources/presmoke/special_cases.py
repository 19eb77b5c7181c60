"""What some of asc-devkit's cases need, and a presmoke tree does not declare.

No other file names a case.
"""

BUILD_USES_CARD = frozenset({"01_simd_cpp_api/01_utilities/05_sanitizer/ms_sanitizer"})
"""Their `build` also runs the program that it built."""

# The custom-op cases all install into CANN's one `opp/vendors` folder.
_FEATURES = "01_simd_cpp_api/02_features"
_STATIC_LIB = f"{_FEATURES}/99_acl_based/00_acl_compilation/custom_op_static_lib"
_PACKAGE = f"{_FEATURES}/99_acl_based/00_acl_compilation/custom_op"
_PARALLEL_PACKAGE = f"{_FEATURES}/99_acl_based/00_acl_compilation/parallel_ops_package"
_PACKAGE_USERS = (
    f"{_FEATURES}/99_acl_based/01_acl_invocation/aclnn_invocation",
    f"{_FEATURES}/99_acl_based/01_acl_invocation/aclop_invocation",
    f"{_FEATURES}/00_framework/01_tensorflow/tensorflow_builtin",
    f"{_FEATURES}/00_framework/01_tensorflow/tensorflow_custom",
    f"{_FEATURES}/00_framework/02_onnx/onnx_plugin",
    "04_aicpu/02_features/00_framework/00_pytorch/tiling_sink_programming",
)

NEEDS: dict[str, tuple[str, ...]] = {
    _PACKAGE: (_STATIC_LIB,),
    **dict.fromkeys(_PACKAGE_USERS, (_PACKAGE,)),
}
AFTER: dict[str, tuple[str, ...]] = {
    _PARALLEL_PACKAGE: (_STATIC_LIB, _PACKAGE, *_PACKAGE_USERS),
}
GROUPS: dict[str, str] = dict.fromkeys(
    (_STATIC_LIB, _PACKAGE, *_PACKAGE_USERS, _PARALLEL_PACKAGE), "custom_op"
)
