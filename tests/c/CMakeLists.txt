# The C library from C99 and from Rust. The files in C++ belong to kvattn-tests-caches.
enable_language(C)
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)

function(kvattn_add_c_program name source library)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${library} kvattn_warnings m)
  if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
    set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)  # which brings their runtime
  endif()
endfunction()

kvattn_add_c_program(kvattn-tests-c c_test.c kvattn::c)
add_test(NAME c.c99 COMMAND kvattn-tests-c ${PROJECT_SOURCE_DIR}/tests/prompt)

kvattn_add_c_program(example-c_decode ${PROJECT_SOURCE_DIR}/examples/c_decode.c kvattn::c_static)
add_test(NAME c.example COMMAND example-c_decode)
set_tests_properties(c.example PROPERTIES PASS_REGULAR_EXPRESSION
                     "199 tokens reused, first output 1.000")

add_test(NAME c.exports COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/exports.sh ${CMAKE_NM}
                                $<TARGET_FILE:kvattn::c> $<TARGET_FILE:kvattn::c_static>)

find_program(KVATTN_RUSTC rustc)
if(KVATTN_RUSTC AND NOT CMAKE_CXX_FLAGS MATCHES -fsanitize)
  add_test(NAME c.rust.build
           COMMAND ${KVATTN_RUSTC} --edition 2021 -D warnings ${CMAKE_CURRENT_SOURCE_DIR}/engine.rs
                   -L $<TARGET_FILE_DIR:kvattn::c> -l kvattn -o rust-engine
                   -C link-arg=-Wl,-rpath,$<TARGET_FILE_DIR:kvattn::c>)
  add_test(NAME c.rust COMMAND ${CMAKE_CURRENT_BINARY_DIR}/rust-engine)
  set_tests_properties(c.rust.build PROPERTIES FIXTURES_SETUP rust)
  set_tests_properties(c.rust PROPERTIES FIXTURES_REQUIRED rust)
else()
  add_test(NAME c.rust COMMAND ${CMAKE_COMMAND} -E echo "skipped: it needs rustc, and no sanitizer")
  set_tests_properties(c.rust PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
endif()
