include(CheckCXXSourceCompiles)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "jaxq's CPU kernels use vector extensions: build with GCC or Clang")
endif()

add_library(jaxq_cpu STATIC isa.cc job.cc ragged.cc sub1_codec.cc)
target_include_directories(jaxq_cpu PUBLIC ..)
target_compile_features(jaxq_cpu PUBLIC cxx_std_17)
set_target_properties(jaxq_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON)

# Compiles kernels.cc into namespace jaxq::cpu::<isa>. The other arguments are compiler flags.
function(jaxq_add_cpu_kernels isa)
  set(target jaxq_cpu_${isa})
  add_library(${target} OBJECT kernels.cc)
  target_include_directories(${target} PRIVATE ..)
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_definitions(${target} PRIVATE JAXQ_ISA=${isa})
  # The source says where a product is fused with a sum, since the bits depend on it.
  target_compile_options(${target} PRIVATE -ffp-contract=off ${ARGN})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(jaxq_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

jaxq_add_cpu_kernels(baseline)

# Asks the compiler, because CMAKE_SYSTEM_PROCESSOR misleads in macOS cross builds.
check_cxx_source_compiles("int main() { return __x86_64__; }" JAXQ_X86_64)
if(JAXQ_X86_64)
  jaxq_add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  jaxq_add_cpu_kernels(avx512 -mavx512f -mavx512bw -mfma -mf16c)
  target_compile_definitions(jaxq_cpu PRIVATE JAXQ_X86_64)
endif()
