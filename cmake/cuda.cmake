# The CUDA back end is a library of its own, which src/device/device.c loads for --device cuda. So nothing else depends
# on CUDA, at build time or at run time.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90) # with code that the driver compiles for any later GPU
endif()
enable_language(CUDA)
find_package(CUDAToolkit 11.7 REQUIRED)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.c src/cuda/*.cu)
add_library(bitmill_cuda MODULE ${cuda_sources})
set_target_properties(bitmill_cuda PROPERTIES OUTPUT_NAME bitmill-cuda CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                              CUDA_RUNTIME_LIBRARY Shared)
set_property(TARGET bitmill_cuda PROPERTY COMPILE_OPTIONS "") # the directory's are a C compiler's
target_compile_options(bitmill_cuda PRIVATE "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow>"
                                            "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
if(BITMILL_WERROR)
  target_compile_options(bitmill_cuda PRIVATE "$<IF:$<COMPILE_LANGUAGE:C>,-Werror,--Werror=all-warnings>")
endif()
target_include_directories(bitmill_cuda PRIVATE include src)
target_link_libraries(bitmill_cuda PRIVATE CUDA::cudart CUDA::cublas CUDA::cusolver)
bitmill_install_module(bitmill_cuda)
