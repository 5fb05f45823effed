add_library(jaxq_cuda STATIC device.cu dispatch.cu dequantize.cu stage.cu sub1 /
            kernels.cu attention / launch.cu attention / prepare.cu) set(targets jaxq_cuda)

#One object per kernel and format, so that they compile in parallel.
    foreach (format Int8 Int4 Fp8 Int2 Ternary)
        add_library(jaxq_cuda_${format} OBJECT decode / launch.cu gemm / wgmma.cu gemm /
                    mma.cu gemm / dp4a.cu)
            target_compile_definitions(jaxq_cuda_${format} PRIVATE JAXQ_DECODER = ${format})
                target_link_libraries(jaxq_cuda PRIVATE jaxq_cuda_${format})
                    list(APPEND targets jaxq_cuda_${format}) endforeach()

                        foreach (target IN LISTS targets)
                            target_compile_options(${target} PRIVATE-- expt - relaxed - constexpr -
                                                       Xfatbin = -compress - all) endforeach()
