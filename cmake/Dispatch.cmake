# One binary for every CPU of an architecture. docs/building.md is the manual.

# The library's table of instruction sets, with "name|architecture|base|flags" for each row.
function(_kvattn_isa_rows result)
  set(file ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../include/kvattn/core/isa_table.hpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} table)
  set(word "([a-z0-9_]+), +")
  set(row "row\\(${word}${word}${word}\"([^\"]*)\"")
  string(REGEX MATCHALL "${row}" rows "${table}")
  list(TRANSFORM rows REPLACE "${row}" "\\1|\\2|\\3|\\4")
  set(${result} ${rows} PARENT_SCOPE)
endfunction()

# The instruction sets of the target architecture that have kernels, the best one last.
function(kvattn_isas result)
  set(processor ${CMAKE_SYSTEM_PROCESSOR})
  if(APPLE AND CMAKE_OSX_ARCHITECTURES)
    set(processor "${CMAKE_OSX_ARCHITECTURES}")
  endif()
  if(processor MATCHES "^(x86_64|amd64|AMD64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
    set(architecture x86_64)
  elseif(processor MATCHES "^(aarch64|arm64|ARM64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
    set(architecture arm64)
  else()
    set(${result} generic PARENT_SCOPE)
    return()
  endif()
  _kvattn_isa_rows(rows)
  list(FILTER rows INCLUDE REGEX "^[^|]+[|]${architecture}[|]")
  list(TRANSFORM rows REPLACE "[|].*" "")
  set(${result} ${rows} PARENT_SCOPE)
endfunction()

# The compiler's flags for one of them.
function(kvattn_isa_flags isa result)
  _kvattn_isa_rows(rows)
  if(NOT ";${rows}" MATCHES ";${isa}[|][^|]+[|]([^|]+)[|]([^;]*)")
    message(FATAL_ERROR "kvattn has no instruction set named ${isa}")
  endif()
  set(base ${CMAKE_MATCH_1})
  string(REPLACE " " ";" added "${CMAKE_MATCH_2}")
  set(flags "")
  if(NOT base STREQUAL "none")
    kvattn_isa_flags(${base} flags)
  elseif(APPLE AND isa STREQUAL "neon")
    set(flags -march=armv8-a)  # its compilers assume the dot products
  endif()
  if(added MATCHES "-march=")
    list(FILTER flags EXCLUDE REGEX "^-march=")
  endif()
  set(${result} ${flags} ${added} PARENT_SCOPE)
endfunction()

# Sets a list to all that are `known` if it is empty, and refuses any other member.
function(_kvattn_choose_from keyword known)
  if(NOT arg_${keyword})
    set(arg_${keyword} ${known})
  endif()
  foreach(member IN LISTS arg_${keyword})
    if(NOT member IN_LIST known)
      list(JOIN known " " known)
      message(FATAL_ERROR "kvattn_add_dispatch: ${keyword} has ${member}; it takes: ${known}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES arg_${keyword})
  set(arg_${keyword} ${arg_${keyword}} PARENT_SCOPE)
endfunction()

# Compiles one instruction set's kernels, and adds them to the library `name`.
function(_kvattn_add_kernels name isa precision_bits)
  set(objects ${name}_${isa})
  add_library(${objects} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src/kernels.cpp)
  target_link_libraries(${objects} PRIVATE kvattn::kvattn)
  target_compile_definitions(${objects} PRIVATE KVATTN_SET=kernels_${isa}
                                                KVATTN_PRECISIONS=${precision_bits}U)
  # Optimized in every build type; and not at link time, which would mix the instruction sets.
  kvattn_isa_flags(${isa} flags)
  target_compile_options(${objects} PRIVATE ${flags} -O2 -fno-lto)
  set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF
                                              INTERPROCEDURAL_OPTIMIZATION OFF)
  if(NOT CMAKE_EXECUTABLE_FORMAT STREQUAL ELF OR NOT CMAKE_NM OR NOT CMAKE_OBJCOPY)
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${objects}>)
    return()
  endif()
  set(isolated ${CMAKE_CURRENT_BINARY_DIR}/${objects}-$<CONFIG>.o)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Isolate.cmake)
  add_custom_command(OUTPUT ${isolated} DEPENDS ${objects} $<TARGET_OBJECTS:${objects}> ${script}
                     COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJCOPY=${CMAKE_OBJCOPY}
                             -DFROM=$<TARGET_OBJECTS:${objects}> -DTO=${isolated} -DSUFFIX=.${isa}
                             -P ${script}
                     COMMENT "Isolating the ${isa} kernels" VERBATIM)
  target_sources(${name} PRIVATE ${isolated})
endfunction()

# kvattn_add_dispatch(<name> [ISAS <isa>...] [PRECISIONS <precision>...])
#
# Makes a static library with the kernels of several instruction sets, by default all of them and
# for every precision. Link it in place of kvattn::kvattn.
function(kvattn_add_dispatch name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ISAS;PRECISIONS")
  if(arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "kvattn_add_dispatch takes ISAS and PRECISIONS, not ${arg_UNPARSED_ARGUMENTS}")
  endif()
  kvattn_isas(isas)
  set(precisions f32 f16 bf16 u8 s8 u4 s4 compact4 compact3)  # in the order of kvattn::Precision
  _kvattn_choose_from(ISAS "${isas}")
  _kvattn_choose_from(PRECISIONS "${precisions}")
  set(bits 0)
  foreach(precision IN LISTS arg_PRECISIONS)
    list(FIND precisions ${precision} place)
    math(EXPR bits "${bits} | (1 << ${place})")
  endforeach()

  add_library(${name} STATIC ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../src/choose.cpp)
  target_link_libraries(${name} PUBLIC kvattn::kvattn)
  list(TRANSFORM arg_ISAS PREPEND kernels_ OUTPUT_VARIABLE sets)
  list(JOIN sets , sets)
  target_compile_definitions(${name} PUBLIC KVATTN_DISPATCH PRIVATE KVATTN_SETS=${sets})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  foreach(isa IN LISTS arg_ISAS)
    _kvattn_add_kernels(${name} ${isa} ${bits})
  endforeach()
endfunction()
