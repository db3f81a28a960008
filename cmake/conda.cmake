# Compiles for any Linux with glibc 2.28 or later, with the g++ of conda-forge that
# scripts/release.sh installs. KVATTN_CONDA_TARGET is x86_64 or aarch64.
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES KVATTN_CONDA_TARGET)
if(NOT KVATTN_CONDA_TARGET STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR ${KVATTN_CONDA_TARGET})
endif()
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH conda_root)
set(conda_bin ${conda_root}/build/toolchains/linux-${KVATTN_CONDA_TARGET}/bin)
set(CMAKE_C_COMPILER ${conda_bin}/${KVATTN_CONDA_TARGET}-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${conda_bin}/${KVATTN_CONDA_TARGET}-conda-linux-gnu-g++)

# conda's own specs would add an RPATH to its folder.
set(conda_flags "-specs=builtin.specs -static-libstdc++ -Wl,--gc-sections")
set(CMAKE_EXE_LINKER_FLAGS_INIT "${conda_flags} -static-libgcc")
set(CMAKE_SHARED_LINKER_FLAGS_INIT "${conda_flags} -static-libgcc")
# Python may end a thread by unwinding it through the module, which takes the system's libgcc_s.
set(CMAKE_MODULE_LINKER_FLAGS_INIT "${conda_flags}")
# libstdc++ needs both, and its references to the second are weak.
set(CMAKE_CXX_STANDARD_LIBRARIES_INIT "-Wl,--no-as-needed -ldl -lpthread")
