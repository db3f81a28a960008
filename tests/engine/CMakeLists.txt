kvattn_glob(sources *_test.cpp)
add_executable(kvattn-tests-engine ${sources})
kvattn_batch(kvattn-tests-engine)
target_include_directories(kvattn-tests-engine PRIVATE ..)
target_link_libraries(kvattn-tests-engine PRIVATE kvattn_engine GTest::gmock GTest::gtest_main)
target_compile_definitions(kvattn-tests-engine PRIVATE
                           KVATTN_RECORD="${CMAKE_CURRENT_SOURCE_DIR}/smollm2.json")
target_compile_options(kvattn-tests-engine PRIVATE $<$<CONFIG:Release>:-O0>)

add_test(NAME engine.tiny_model COMMAND kvattn-tests-engine --gtest_filter=-RealModel.*)
add_test(NAME engine.real_model COMMAND kvattn-tests-engine --gtest_filter=RealModel.*)
set_tests_properties(engine.real_model PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
# Their many short parallel regions crawl if another test holds a core.
set_tests_properties(engine.tiny_model engine.real_model PROPERTIES RUN_SERIAL ON)
