# The extension module of the Python package, which `pip install .` builds. docs/python.md is the
# manual.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

kvattn_glob(sources *.cpp)
if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
# The domain keeps it from sharing nanobind's state with a module that has another C++ runtime.
nanobind_add_module(_core ${abi} NB_DOMAIN kvattn NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
kvattn_batch(_core)
target_link_libraries(_core PRIVATE kvattn_dispatch Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O2>)
target_compile_definitions(_core PRIVATE KVATTN_VERSION="${PROJECT_VERSION}")
if(CMAKE_EXECUTABLE_FORMAT STREQUAL ELF)
  # Its kernels, and a static C++ runtime, stay apart from those of any other library in the process.
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  target_link_options(_core PRIVATE LINKER:--version-script=${exports})
  set_target_properties(_core PROPERTIES LINK_DEPENDS ${exports})
endif()
install(TARGETS _core LIBRARY DESTINATION kvattn)

set(stub ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi)
add_custom_command(
  OUTPUT ${stub}
  COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/stubs.py $<TARGET_FILE:_core> ${stub}
  DEPENDS _core stubs.py VERBATIM)
add_custom_target(_core_stub ALL DEPENDS ${stub})
install(FILES ${stub} DESTINATION kvattn)
