import pytest

from npuflow.devices.out_of_memory import says_out_of_memory, skips_for_memory


@pytest.mark.parametrize(
    "text",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "RuntimeError: CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: NPU out of memory.",
        "aclrtMalloc returned ACL_ERROR_RT_MEMORY_ALLOCATION",
        "hipErrorOutOfMemory",
        "terminate called after throwing an instance of 'std::bad_alloc'",
    ],
)
def test_a_lack_of_memory_has_many_spellings(text):
    assert says_out_of_memory(text)


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: an illegal memory access was encountered",
        "out of resource: shared memory, Required: 98304",
        "FAILED test_oom[large]",
        "./check --oom-retries 0 failed",
    ],
)
def test_other_errors_about_memory_are_not_one(text):
    assert not says_out_of_memory(text)


def test_a_skip_may_only_mention_memory():
    assert skips_for_memory("needs 40 GB") and skips_for_memory("Free memory is below the need")
    assert not skips_for_memory("needs sm_90") and not skips_for_memory("too much shared memory")
