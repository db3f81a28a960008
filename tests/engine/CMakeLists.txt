kvattn_glob(sources *_test.cpp)
add_executable(kvattn-tests-engine ${sources})
kvattn_batch(kvattn-tests-engine)
target_include_directories(kvattn-tests-engine PRIVATE ..)
target_link_libraries(kvattn-tests-engine PRIVATE kvattn_engine GTest::gmock GTest::gtest_main)
target_compile_definitions(kvattn-tests-engine PRIVATE
                           KVATTN_RECORD="${CMAKE_CURRENT_SOURCE_DIR}/smollm2.json")
target_compile_options(kvattn-tests-engine PRIVATE $<$<CONFIG:Release>:-O0>)

kvattn_add_gtest(engine.tiny_model kvattn-tests-engine --gtest_filter=-RealModel.*)
kvattn_add_gtest(engine.real_model kvattn-tests-engine --gtest_filter=RealModel.*)
set_tests_properties(engine.real_model PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
# Their many short parallel regions crawl if another test holds a core.
set_tests_properties(engine.tiny_model engine.real_model PROPERTIES RUN_SERIAL ON)
