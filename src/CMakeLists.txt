# kvattn_dispatch: the one set of dispatched kernels that all of a build's programs link. Its flags
# do not depend on which programs those are, so ccache shares it between builds too.
set(KVATTN_ISAS "" CACHE STRING
    "The instruction sets of the compiled libraries and of portable programs; nothing for all")
set(KVATTN_KERNEL_FLAGS "" CACHE STRING "Further flags for the dispatched kernels")

if(KVATTN_BUILD_TESTS AND NOT KVATTN_PORTABLE)
  set(isas ${kvattn_test_isas})
elseif(KVATTN_ISAS)
  set(isas ${KVATTN_ISAS})
elseif(KVATTN_PORTABLE OR KVATTN_BUILD_C OR KVATTN_BUILD_GGML OR KVATTN_BUILD_PYTHON)
  kvattn_isas(isas)
else()
  set(isas ${kvattn_best_isa})  # for the benchmark of dispatch
endif()

set(precisions "")  # all
if(PROJECT_IS_TOP_LEVEL
   AND NOT (kvattn_has_programs OR KVATTN_PORTABLE OR KVATTN_BUILD_C OR KVATTN_BUILD_PYTHON))
  set(precisions f32 f16 bf16 u8 s8 u4 s4)  # those of ggml's types, for the preload
endif()

set(CMAKE_CXX_EXTENSIONS OFF)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
kvattn_add_dispatch(kvattn_dispatch ISAS ${isas} PRECISIONS ${precisions})
target_link_libraries(kvattn_dispatch PRIVATE kvattn_warnings)
foreach(isa IN LISTS isas)
  target_link_libraries(kvattn_dispatch_${isa} PRIVATE kvattn_warnings)
  target_compile_options(kvattn_dispatch_${isa} PRIVATE ${KVATTN_KERNEL_FLAGS})
endforeach()
