# What all of the project's own targets share. None of this reaches a user of the library.
set(CMAKE_OPTIMIZE_DEPENDENCIES ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  find_program(KVATTN_CCACHE ccache)
  if(KVATTN_CCACHE)
    # With relative paths it also hits for another build folder, and for another clone.
    set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR})
    if(KVATTN_ZIG)  # each build folder has its own script for it
      list(APPEND CMAKE_CXX_COMPILER_LAUNCHER CCACHE_COMPILERCHECK=content)
    endif()
    list(APPEND CMAKE_CXX_COMPILER_LAUNCHER ${KVATTN_CCACHE})
  endif()
endif()

option(KVATTN_WERROR "Make warnings errors" OFF)
add_library(kvattn_warnings INTERFACE)
target_compile_options(kvattn_warnings INTERFACE -Wall -Wextra -Wconversion -Wshadow -Wpedantic
                       $<$<BOOL:${KVATTN_WERROR}>:-Werror>)

# kvattn_glob(<result> <pattern>... [EXCEPT <regex>])
#
# Lists files, relative to this folder. The next build notices a new one.
function(kvattn_glob result)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXCEPT "")
  file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ${arg_UNPARSED_ARGUMENTS})
  if(arg_EXCEPT)
    list(FILTER files EXCLUDE REGEX ${arg_EXCEPT})
  endif()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

# Compiles a target's files in one batch for each folder, as reading the headers takes longer than
# compiling most files. Folders with fewer than five of its files share a batch. Batches that are
# larger slow down the build after an edit; with KVATTN_BATCHES=target there is only one.
function(kvattn_batch target)
  get_target_property(sources ${target} SOURCES)
  set(batches "")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "in_${folder}" batch)
    list(APPEND ${batch} ${source})
    list(APPEND batches ${batch})
  endforeach()
  list(REMOVE_DUPLICATES batches)
  foreach(batch IN LISTS batches)
    list(LENGTH ${batch} count)
    set(name ${batch})
    if(count LESS 5 OR KVATTN_BATCHES STREQUAL "target")
      set(name rest)
    endif()
    set_source_files_properties(${${batch}} PROPERTIES UNITY_GROUP ${name})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()
set(KVATTN_BATCHES folder CACHE STRING "Compile one batch for each folder, or for each target")
