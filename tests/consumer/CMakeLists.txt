# An engine that has kvattn in one folder and its tests in another.
cmake_minimum_required(VERSION 3.22)
project(engine CXX)

add_subdirectory(../.. kvattn)
add_subdirectory(tests)
if(TARGET kvattn-tune OR TARGET kvattn_program)
  message(FATAL_ERROR "kvattn added its own programs to its parent")
endif()
