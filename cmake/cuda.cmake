# Enables CUDA with the chosen compiler and architectures, and sets `cuda_codes`, a list
# such as `sm_80;compute_90`, and `architecture_names`.

# JAXQ_NVCC, or else the build requirement's nvcc, or else the one on PATH.
function(find_nvcc result)
  if(JAXQ_NVCC)
    find_program(nvcc "${JAXQ_NVCC}" NO_CACHE)
    set(problem "JAXQ_NVCC is '${JAXQ_NVCC}', which is not a program")
  else()
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';', end='')"
      OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
    find_program(nvcc nvcc
      PATHS ${python_path} PATH_SUFFIXES nvidia/cu13/bin NO_DEFAULT_PATH NO_CACHE)
    find_program(nvcc nvcc NO_CACHE)
    set(problem "There is no nvcc among the Python packages or on PATH")
  endif()
  if(NOT nvcc)
    message(FATAL_ERROR "${problem}. Set JAXQ_NVCC to the path of a CUDA compiler, "
                        "or JAXQ_CUDA=OFF to build jaxq for the CPU alone.")
  endif()
  set(${result} "${nvcc}" PARENT_SCOPE)
endfunction()

function(find_native_architectures result)
  execute_process(
    COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "JAXQ_CUDA_ARCHITECTURES is 'native', but nvidia-smi finds no GPU. "
                        "Name the architectures instead, such as '80;90a'.")
  endif()
  string(REPLACE "9.0" "9.0a" capabilities "${capabilities}")
  string(REPLACE "." "" capabilities "${capabilities}")
  set(${result} "${capabilities}" PARENT_SCOPE)
endfunction()

# Compiles a target to each of the codes that follow it.
function(compile_for target)
  foreach(code IN LISTS ARGN)
    string(REGEX REPLACE "^[a-z]+_" "" source ${code})
    # No kernel uses an instruction that is newer than sm_90. So later cards share its PTX, and
    # nvcc's front end runs once for them all.
    if(code MATCHES "^sm_[0-9][0-9][0-9]$")
      set(source 90)
    endif()
    target_compile_options(${target} PRIVATE --generate-code=arch=compute_${source},code=${code})
  endforeach()
endfunction()

if(JAXQ_CUDA_ARCHITECTURES STREQUAL "native")
  find_native_architectures(JAXQ_CUDA_ARCHITECTURES)
endif()
string(REGEX MATCHALL "[^;, \n]+" architectures "${JAXQ_CUDA_ARCHITECTURES}")
list(REMOVE_DUPLICATES architectures)
foreach(architecture IN LISTS architectures)
  if(architecture MATCHES "^([0-9]+[af]?)-virtual$")
    list(APPEND cuda_codes compute_${CMAKE_MATCH_1})
  elseif(architecture MATCHES "^([0-9]+[af]?)(-real)?$")
    list(APPEND cuda_codes sm_${CMAKE_MATCH_1})
  else()
    message(FATAL_ERROR "JAXQ_CUDA_ARCHITECTURES holds '${architecture}'. It takes 'native', or "
                        "a list such as '80;90a;90-virtual'.")
  endif()
endforeach()
list(JOIN cuda_codes ", " architecture_names)

find_nvcc(CMAKE_CUDA_COMPILER)
message(STATUS "jaxq: compiling for ${architecture_names} with ${CMAKE_CUDA_COMPILER}")

# nvcc looks for its libraries in lib64, but the Python packages put them in lib.
cmake_path(SET cuda_libraries NORMALIZE "${CMAKE_CUDA_COMPILER}/../../lib")
if(EXISTS "${cuda_libraries}/libcudart_static.a")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${cuda_libraries}\"")
  link_directories("${cuda_libraries}")
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # compile_for names them.
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # It opens the driver on first use, not on import.
enable_language(CUDA)
