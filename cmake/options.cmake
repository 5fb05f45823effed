# The build's options, which docs/install.md describes.

# A CMake define wins over the environment variable of the same name, which wins over the default.
function(jaxq_option name default)
  if(DEFINED ${name})
    return()
  elseif("$ENV{${name}}" STREQUAL "")
    set(${name} "${default}" PARENT_SCOPE)
  else()
    set(${name} "$ENV{${name}}" PARENT_SCOPE)
  endif()
endfunction()

jaxq_option(JAXQ_CUDA "${LINUX}")
# The PTX is for 90, since that of 90a would not run on newer cards.
jaxq_option(JAXQ_CUDA_ARCHITECTURES "75;80;89;90a;100;120;90-virtual")
jaxq_option(JAXQ_NVCC "")
