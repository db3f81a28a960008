# An engine in C alone, on an installed package. .ci/release.sh builds it on each archive.
cmake_minimum_required(VERSION 3.22)
project(engine C)

find_package(kvattn 0.3 REQUIRED)
link_libraries(m)

add_executable(c_test ../../c/c_test.c)
target_link_libraries(c_test PRIVATE kvattn::c)
add_executable(c_test_static ../../c/c_test.c)
target_link_libraries(c_test_static PRIVATE kvattn::c_static)
