# For a build that tests `amx` on a CPU without it. Every program with kernels gets the emulator.
add_library(kvattn-amx-emulator SHARED emulator.cpp)
target_compile_features(kvattn-amx-emulator PRIVATE cxx_std_20)
target_compile_options(kvattn-amx-emulator PRIVATE -O2 -mavx512f)
target_link_libraries(kvattn-amx-emulator PRIVATE kvattn_warnings ${CMAKE_DL_LIBS})
target_link_libraries(kvattn_kernels INTERFACE kvattn-amx-emulator)
target_link_libraries(kvattn-tests-simd-amx PRIVATE kvattn-amx-emulator)

add_executable(kvattn-tests-amx emulator_test.cpp fallback_test.cpp unit_test.cpp
               ../attention/features_test.cpp ../attention/latent_test.cpp
               ../attention/selection_test.cpp)
kvattn_batch(kvattn-tests-amx)
target_link_libraries(kvattn-tests-amx PRIVATE kvattn_test_support kvattn_quick_build)
kvattn_add_gtest(amx.unit kvattn-tests-amx --gtest_brief=1)

add_executable(kvattn-tests-amx-headers fallback_test.cpp)
set_target_properties(kvattn-tests-amx-headers PROPERTIES UNITY_BUILD OFF)
kvattn_isa_flags(amx flags)
target_compile_options(kvattn-tests-amx-headers PRIVATE ${flags})
target_link_libraries(kvattn-tests-amx-headers PRIVATE kvattn_program kvattn::testing
                      GTest::gtest_main kvattn-amx-emulator)
kvattn_add_gtest(amx.headers kvattn-tests-amx-headers --gtest_brief=1)

# A program checks the unit once, so each fault needs a run of its own.
foreach(fault permission bf16 int8)
  kvattn_add_gtest(amx.unit.${fault} kvattn-tests-amx --gtest_brief=1 --gtest_filter=AmxCheck.*)
  kvattn_add_gtest(amx.headers.${fault} kvattn-tests-amx-headers --gtest_brief=1)
  set_tests_properties(amx.unit.${fault} amx.headers.${fault} PROPERTIES
                       ENVIRONMENT KVATTN_AMX_FAULT=${fault})
endforeach()

add_executable(kvattn-amx-count count.cpp)
target_link_libraries(kvattn-amx-count PRIVATE kvattn_kernels kvattn_quick_build)
