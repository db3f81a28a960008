add_executable(kvattn-tests-tuner advice_test.cpp arguments_test.cpp layer_kinds_test.cpp
               model_config_test.cpp search_test.cpp whole_model_test.cpp)
target_compile_definitions(kvattn-tests-tuner
                           PRIVATE "KVATTN_CONFIGS=\"${PROJECT_SOURCE_DIR}/examples/configs\"")
target_link_libraries(kvattn-tests-tuner PRIVATE kvattn_tuner GTest::gmock GTest::gtest_main)
target_compile_options(kvattn-tests-tuner PRIVATE $<$<CONFIG:Release>:-O0>)
set_target_properties(kvattn-tests-tuner PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
add_test(NAME tuner.parts COMMAND kvattn-tests-tuner --gtest_brief=1)

add_test(NAME tuner.program
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/program_test.sh $<TARGET_FILE:kvattn-tune>
                 ${CMAKE_CXX_COMPILER} ${kvattn_user_flags})
