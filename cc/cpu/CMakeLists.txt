include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "jaxq's CPU kernels use vector extensions: build with GCC or Clang")
endif()

add_library(jaxq_cpu STATIC attention/job.cc bands.cc byte_levels.cc crew.cc features.cc isa.cc
  job.cc plan.cc sub1_codec.cc)
target_include_directories(jaxq_cpu PUBLIC ..)
target_compile_features(jaxq_cpu PUBLIC cxx_std_17)
set_target_properties(jaxq_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON)

# Compiles kernels into namespace jaxq::cpu::<isa>, if the compiler knows the flags. Every
# instruction set has dot products of its own. Only one with WIDER_VECTORS has the float kernels too.
function(jaxq_add_cpu_kernels isa)
  cmake_parse_arguments(arg WIDER_VECTORS "" FLAGS ${ARGN})
  if(arg_FLAGS)
    list(JOIN arg_FLAGS " " flags)
    check_cxx_compiler_flag("${flags}" JAXQ_BUILDS_${isa})
    if(NOT JAXQ_BUILDS_${isa})
      return()
    endif()
  endif()
  set(target jaxq_cpu_${isa})
  add_library(${target} OBJECT install.cc dot/kernels.cc)
  if(arg_WIDER_VECTORS)
    target_sources(${target} PRIVATE float_kernels.cc attention/kernels.cc)
  endif()
  target_include_directories(${target} PRIVATE ..)
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_definitions(${target} PRIVATE
    JAXQ_ISA=${isa} JAXQ_ISA_${isa} JAXQ_WIDER_VECTORS=$<BOOL:${arg_WIDER_VECTORS}>)
  # The source says where a product is fused with a sum, since the bits depend on it.
  target_compile_options(${target} PRIVATE -ffp-contract=off ${arg_FLAGS})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(jaxq_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
  set(built "${built} EACH(${isa})" PARENT_SCOPE)
endfunction()

# Asks the compiler, because CMAKE_SYSTEM_PROCESSOR misleads in macOS cross builds.
check_cxx_source_compiles("int main() { return __x86_64__; }" JAXQ_X86_64)
check_cxx_source_compiles("int main() { return __aarch64__; }" JAXQ_AARCH64)

set(built "")
jaxq_add_cpu_kernels(baseline WIDER_VECTORS)
if(JAXQ_X86_64)
  # -O3 unrolls the loops that stand in for missing instructions, which triples the time to compile.
  target_compile_options(jaxq_cpu_baseline PRIVATE $<$<CONFIG:Release>:-O2>)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw)
  jaxq_add_cpu_kernels(avx2 WIDER_VECTORS FLAGS ${avx2})
  jaxq_add_cpu_kernels(avx_vnni FLAGS ${avx2} -mavxvnni)
  jaxq_add_cpu_kernels(avx512 WIDER_VECTORS FLAGS ${avx512})
  jaxq_add_cpu_kernels(avx512_vnni FLAGS ${avx512} -mavx512vnni)
  jaxq_add_cpu_kernels(avx512_bf16 FLAGS ${avx512} -mavx512bf16)
  jaxq_add_cpu_kernels(amx FLAGS ${avx512} -mamx-tile -mamx-int8 -mamx-bf16)
elseif(JAXQ_AARCH64)
  jaxq_add_cpu_kernels(dotprod FLAGS -march=armv8.2-a+dotprod)
  jaxq_add_cpu_kernels(i8mm FLAGS -march=armv8.2-a+dotprod+i8mm)
endif()

file(CONFIGURE OUTPUT built_isas.h CONTENT "#define JAXQ_BUILT_ISAS(EACH)${built}\n")
target_include_directories(jaxq_cpu PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(jaxq_cpu PRIVATE $<$<BOOL:${JAXQ_BUILDS_amx}>:JAXQ_HAS_AMX>)
