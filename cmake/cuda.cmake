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
                                              CUDA_RUNTIME_LIBRARY Shared INSTALL_RPATH_USE_LINK_PATH ON)
set_property(TARGET bitmill_cuda PROPERTY COMPILE_OPTIONS "") # the directory's are a C compiler's
target_compile_options(bitmill_cuda PRIVATE "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow>"
                                            "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>")
if(BITMILL_WERROR)
  target_compile_options(bitmill_cuda PRIVATE "$<IF:$<COMPILE_LANGUAGE:C>,-Werror,--Werror=all-warnings>")
endif()
target_include_directories(bitmill_cuda PRIVATE include src)
target_link_libraries(bitmill_cuda PRIVATE CUDA::cudart CUDA::cublas CUDA::cusolver)

# The command and the shared library seek it beside themselves, and the command also in the folder of libraries.
if(SKBUILD)
  install(TARGETS bitmill_cuda DESTINATION bitmill)
  install(TARGETS bitmill_cuda DESTINATION "${SKBUILD_DATA_DIR}/lib")
  set(command_to_libraries ../lib)
else()
  install(TARGETS bitmill_cuda DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  file(RELATIVE_PATH command_to_libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
endif()
set_target_properties(bitmill_command PROPERTIES BUILD_RPATH $ORIGIN INSTALL_RPATH $ORIGIN/${command_to_libraries})
set_target_properties(bitmill_shared PROPERTIES BUILD_RPATH $ORIGIN INSTALL_RPATH $ORIGIN)
