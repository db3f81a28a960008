# The part of the tests that runs on every system: those of memory, threads and files, and a few of
# the kernels. On Linux other programs hold them all, so there it is built only on request.
add_executable(kvattn-tests-system
    ../attention/lifetime_test.cpp
    ../cache/channels_test.cpp
    ../cache/compact_test.cpp
    ../cache/copy_sequence_test.cpp
    ../cache/edit_test.cpp
    ../cache/random_history_test.cpp
    ../cache/random_operations_test.cpp
    ../cache/room_test.cpp
    ../model/files_test.cpp
    ../model/server_test.cpp
    ../prompt/compact_fixture_test.cpp
    ../prompt/fixture_test.cpp
    ../prompt/hints_test.cpp
    ../prompt/history_fixture_test.cpp
    ../prompt/names_test.cpp
    ../prompt/prompt_test.cpp
    ../step/undo_test.cpp
    ../testing/few_stores_test.cpp)
target_link_libraries(kvattn-tests-system PRIVATE kvattn_test_support)
target_compile_options(kvattn-tests-system PRIVATE $<$<CONFIG:Release>:-O0>)  # they run briefly
set_target_properties(kvattn-tests-system PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                                                     EXPORT_COMPILE_COMMANDS OFF)

if(WIN32)
  target_sources(kvattn-tests-system PRIVATE windows_drafts_test.cpp windows_test.cpp)
  set_source_files_properties(windows_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND avx2 IN_LIST kvattn_test_isas)
    target_sources(kvattn-tests-system PRIVATE spills_test.cpp)
    set_source_files_properties(spills_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                           COMPILE_OPTIONS -mavx)
  endif()
endif()

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  set_target_properties(kvattn-tests-system PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  kvattn_add_gtest(system kvattn-tests-system --gtest_brief=1)
endif()
