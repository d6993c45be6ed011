# A stand-in for the CUDA back end, under its file name. Tests put this folder in LD_LIBRARY_PATH.
add_library(bitmill_sealed MODULE sealed.c)
set_target_properties(bitmill_sealed PROPERTIES OUTPUT_NAME bitmill-cuda)
target_include_directories(bitmill_sealed PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bitmill_sealed PRIVATE bitmill bitmill_dependencies)

# The kernels' own source on a simulator. Sanitizers cannot follow its coroutines.
if(NOT BITMILL_SANITIZE)
  enable_language(CXX)
  file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cu)
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  add_library(simulated_kernels OBJECT ${kernels})
  set_property(TARGET simulated_kernels PROPERTY COMPILE_OPTIONS -ffp-contract=off) # the directory's are for C
  target_include_directories(simulated_kernels PUBLIC simulator ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)

  pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
  add_executable(test_cuda_kernels test_cuda_kernels.c simulator/threads.c)
  target_link_libraries(test_cuda_kernels PRIVATE simulated_kernels bitmill bitmill_dependencies PkgConfig::CMOCKA)
  add_test(NAME test_cuda_kernels COMMAND test_cuda_kernels)

  add_executable(test_cuda_driver test_cuda_driver.c simulator/threads.c simulator/libraries.c
                                  ${PROJECT_SOURCE_DIR}/src/cuda/driver.c)
  target_link_libraries(test_cuda_driver PRIVATE simulated_kernels bitmill bitmill_dependencies PkgConfig::CMOCKA)
  add_test(NAME test_cuda_driver COMMAND test_cuda_driver)
endif()
