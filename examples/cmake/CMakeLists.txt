# An ordinary CTest project. Nothing in it knows of npuflow.
cmake_minimum_required(VERSION 3.20)
project(vectors C)
enable_testing()

add_library(vectors src/vectors.c)
target_include_directories(vectors PUBLIC src)

# Each kernel's test takes one card.
foreach(kernel dot scale)
  add_executable(test_${kernel} tests/test_${kernel}.c)
  target_link_libraries(test_${kernel} vectors)
  add_test(NAME ${kernel} COMMAND test_${kernel})
  set_tests_properties(${kernel} PROPERTIES LABELS npu RESOURCE_GROUPS npus:1)
endforeach()

# This test declares no resource, so it takes a CPU slot. Its output decides its verdict.
add_test(NAME dot_prints_its_result COMMAND test_dot)
set_tests_properties(dot_prints_its_result PROPERTIES PASS_REGULAR_EXPRESSION "dot = 32")
