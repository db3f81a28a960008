# One source with two sets of flags, and no inlining that could hide a shared function.
foreach(isa generic ${kvattn_best_isa})
  kvattn_isa_flags(${isa} flags)
  add_library(linking_${isa} OBJECT engine.cpp)
  target_link_libraries(linking_${isa} PRIVATE kvattn_program)
  target_compile_options(linking_${isa} PRIVATE ${flags} -O0 -g1)
endforeach()
set_target_properties(linking_${kvattn_best_isa} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # lint it once
target_compile_definitions(linking_generic PRIVATE KVATTN_ENGINE=plain_engine)
target_compile_definitions(linking_${kvattn_best_isa} PRIVATE KVATTN_ENGINE=vector_engine)

add_library(linking_main OBJECT linking_test.cpp)
target_link_libraries(linking_main PUBLIC kvattn_program GTest::gtest_main)

foreach(order "generic;${kvattn_best_isa}" "${kvattn_best_isa};generic")
  list(GET order 0 first)
  list(GET order 1 second)
  add_executable(kvattn-linking-${first}-first
                 $<TARGET_OBJECTS:linking_${first}> $<TARGET_OBJECTS:linking_${second}>)
  target_link_libraries(kvattn-linking-${first}-first PRIVATE linking_main)
  kvattn_add_gtest(linking.${first}_first kvattn-linking-${first}-first)
endforeach()

add_test(NAME linking.shared_symbols
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/shared_symbols.sh ${CMAKE_OBJDUMP}
                 $<TARGET_OBJECTS:linking_generic> $<TARGET_OBJECTS:linking_${kvattn_best_isa}>
                 ${CMAKE_LINKER})

add_library(linking_asks_only OBJECT asks_only.cpp)
target_link_libraries(linking_asks_only PRIVATE kvattn_program)
target_compile_options(linking_asks_only PRIVATE -O0 -g1)
add_test(NAME linking.asking_brings_no_kernels
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/no_kernels.sh ${CMAKE_NM}
                 $<TARGET_OBJECTS:linking_asks_only> $<TARGET_OBJECTS:linking_generic>)
