# Cross-compiles with the clang, libc++ and system headers that zig brings. KVATTN_ZIG is the program,
# and KVATTN_ZIG_TARGET a target such as aarch64-macos.11.0.
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES KVATTN_ZIG KVATTN_ZIG_TARGET)
string(REGEX MATCH "^([^-]+)-([a-z]+)" matched ${KVATTN_ZIG_TARGET})
set(system_linux Linux)
set(system_macos Darwin)
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(CMAKE_SYSTEM_NAME ${system_${CMAKE_MATCH_2}})

# ccache tells compilers apart by the text of the scripts below.
file(REAL_PATH ${KVATTN_ZIG} zig)
execute_process(COMMAND ${zig} version OUTPUT_VARIABLE zig_version OUTPUT_STRIP_TRAILING_WHITESPACE)

# CMake wants a program for each tool. zig also has its own names for Arm's architectures.
function(zig_tool variable name)
  set(script ${CMAKE_BINARY_DIR}/zig/${name})
  list(JOIN ARGN " " arguments)
  file(CONFIGURE OUTPUT ${script} @ONLY CONTENT [[#!/usr/bin/env bash
# zig @zig_version@
set -- "${@/#-march=armv8-a/-mcpu=generic}"
exec '@zig@' @name@ @arguments@ "${@/#-march=armv8.2-a/-mcpu=generic+v8_2a}"
]])
  file(CHMOD ${script} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  set(${variable} ${script} CACHE FILEPATH "")
endfunction()

# By default zig adds debug information, and UBSan to unoptimized files.
zig_tool(CMAKE_C_COMPILER cc -target ${KVATTN_ZIG_TARGET} -g0 -fno-sanitize=undefined)
zig_tool(CMAKE_CXX_COMPILER c++ -target ${KVATTN_ZIG_TARGET} -g0 -fno-sanitize=undefined)
zig_tool(CMAKE_AR ar)
zig_tool(CMAKE_RANLIB ranlib)
set(CMAKE_INSTALL_NAME_TOOL /bin/false CACHE FILEPATH "")  # CMake wants one, and nothing needs it

# As in Apple's clang. With modules, its <math.h> and libc++'s <float.h> hide each other's macros.
if(CMAKE_SYSTEM_NAME STREQUAL Darwin)
  set(CMAKE_CXX_FLAGS_INIT -fno-cxx-modules)
  # Unless it runs on a Mac, CMake knows no @rpath, and names a library by its build folder.
  set(CMAKE_USER_MAKE_RULES_OVERRIDE ${CMAKE_BINARY_DIR}/zig/rules.cmake)
  file(CONFIGURE OUTPUT ${CMAKE_USER_MAKE_RULES_OVERRIDE}
       CONTENT "set(CMAKE_SHARED_LIBRARY_RUNTIME_C_FLAG -Wl,-rpath,)\n")
endif()
