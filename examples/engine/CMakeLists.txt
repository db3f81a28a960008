kvattn_dependency(CLI11)
kvattn_dependency(Eigen3)
kvattn_dependency(fmt)
kvattn_dependency(nlohmann_json)
find_package(ICU QUIET COMPONENTS uc i18n)
if(NOT ICU_FOUND)
  message(NOTICE "kvattn: the example engine is left out, as its tokenizer needs ICU (libicu-dev).")
  return()
endif()

add_library(kvattn_engine STATIC
            byte_pairs.cpp caches.cpp checkpoint.cpp config.cpp draft.cpp generate.cpp measure.cpp
            model.cpp tokenizer.cpp)
target_include_directories(kvattn_engine PUBLIC ..)
target_link_libraries(kvattn_engine PUBLIC Eigen3::Eigen fmt::fmt nlohmann_json::nlohmann_json
                      ICU::uc ICU::i18n)
target_compile_definitions(kvattn_engine PUBLIC EIGEN_DONT_PARALLELIZE)
set_target_properties(kvattn_engine PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(kvattn_engine PUBLIC ${kvattn_cpu_flags})
# These two only save compile time, by taking the kernels that the other programs have too.
target_link_libraries(kvattn_engine PUBLIC kvattn_kernels)
target_compile_options(kvattn_engine PRIVATE -include${PROJECT_SOURCE_DIR}/bench/common/stores.hpp)

add_executable(kvattn-engine main.cpp)
target_link_libraries(kvattn-engine PRIVATE kvattn_engine CLI11::CLI11)
target_compile_options(kvattn-engine PRIVATE $<$<CONFIG:Release>:-O0>)
