# A package that may be moved: the headers, the CMake and pkg-config files, and the dispatch helper.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(data_dir ${CMAKE_INSTALL_DATADIR}/kvattn)

set_target_properties(kvattn_testing PROPERTIES EXPORT_NAME testing)
install(TARGETS kvattn kvattn_testing EXPORT kvattn INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT kvattn NAMESPACE kvattn:: FILE kvattnTargets.cmake DESTINATION ${data_dir}/cmake)
install(DIRECTORY include/kvattn TYPE INCLUDE)
install(FILES src/choose.cpp src/kernels.cpp DESTINATION ${data_dir}/src)
# Dispatch.cmake finds this as it does in the source tree, wherever the headers go.
install(FILES include/kvattn/core/isa_table.hpp DESTINATION ${data_dir}/include/kvattn/core)
install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN CMakeLists.txt EXCLUDE)  # which need this tree

# A program that asks for an older release is offered this one; see docs/compatibility.md.
write_basic_package_version_file(kvattnConfigVersion.cmake COMPATIBILITY AnyNewerVersion
                                 ARCH_INDEPENDENT)
install(FILES cmake/Dependencies.cmake cmake/Dispatch.cmake cmake/Isolate.cmake
              cmake/kvattnConfig.cmake ${PROJECT_BINARY_DIR}/kvattnConfigVersion.cmake
        DESTINATION ${data_dir}/cmake)

file(RELATIVE_PATH include_from_pc ${CMAKE_INSTALL_FULL_DATADIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/kvattn.pc.in kvattn.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/kvattn.pc DESTINATION ${CMAKE_INSTALL_DATADIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME ${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
