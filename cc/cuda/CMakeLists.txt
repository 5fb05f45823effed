add_library(jaxq_cuda STATIC device.cu dispatch.cu dequantize.cu fused.cu stage.cu sub1/kernels.cu
  attention/launch.cu attention/prepare.cu cached/launch.cu experts/launch.cu)
compile_for(jaxq_cuda ${cuda_codes})
set(targets jaxq_cuda)

set(format_table "${PROJECT_SOURCE_DIR}/cc/formats/formats.h")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${format_table}")
file(READ "${format_table}" source)
string(REGEX MATCH "using AnyDecoder =[ \n]+OneOf<([^>]+)>" _ "${source}")
string(REGEX MATCHALL "[A-Za-z0-9]+" decoders "${CMAKE_MATCH_1}")

# sm_89 runs sm_80's code, and adds only fp8 products. These are the decoders that have them.
set(fp8_decoders Int4 Fp8)
set(codes_without_fp8 ${cuda_codes})
if("sm_80" IN_LIST cuda_codes)
  list(REMOVE_ITEM codes_without_fp8 sm_89)
endif()

# One object for each decoder, so that they compile in parallel.
foreach(decoder IN LISTS decoders)
  add_library(jaxq_cuda_${decoder} OBJECT kernels.cu)
  target_compile_definitions(jaxq_cuda_${decoder} PRIVATE JAXQ_DECODER=${decoder})
  if(decoder IN_LIST fp8_decoders)
    compile_for(jaxq_cuda_${decoder} ${cuda_codes})
  else()
    compile_for(jaxq_cuda_${decoder} ${codes_without_fp8})
  endif()
  target_link_libraries(jaxq_cuda PRIVATE jaxq_cuda_${decoder})
  list(APPEND targets jaxq_cuda_${decoder})
endforeach()

foreach(target IN LISTS targets)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
endforeach()
