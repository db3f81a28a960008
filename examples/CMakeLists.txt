# As a user builds them: from the headers alone, for this CPU.
add_executable(example-decode decode.cpp)
add_executable(example-conformance conformance.cpp)
target_link_libraries(example-conformance PRIVATE kvattn::testing GTest::gtest_main)
foreach(example decode conformance)
  target_link_libraries(example-${example} PRIVATE kvattn_program kvattn_quick_build)
  target_compile_options(example-${example} PRIVATE ${kvattn_cpu_flags})
  add_test(NAME example.${example} COMMAND example-${example})
endforeach()

# On the kernels that are built already.
foreach(example eigen own_memory paged server shared_prefix two_caches)
  add_executable(example-${example} ${example}.cpp)
  target_link_libraries(example-${example} PRIVATE kvattn_kernels Eigen3::Eigen kvattn_quick_build)
  add_test(NAME example.${example} COMMAND example-${example})
endforeach()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX QUIET)
if(MPI_FOUND)
  add_executable(example-mpi mpi.cpp)
  target_link_libraries(example-mpi PRIVATE kvattn_kernels MPI::MPI_CXX kvattn_quick_build)
  # Local ranks only, however few cores there are, and in a container too.
  set(settings OMPI_MCA_btl=self,vader OMPI_MCA_rmaps_base_oversubscribe=1
      PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_ALLOW_RUN_AS_ROOT=1
      OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 ASAN_OPTIONS=detect_leaks=0)
  foreach(ranks 2 3)
    add_test(NAME example.mpi.${ranks}
             COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:example-mpi>)
    set_tests_properties(example.mpi.${ranks} PROPERTIES ENVIRONMENT "${settings}" TIMEOUT 120)
  endforeach()
endif()
