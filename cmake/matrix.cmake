# The BLAS is loaded when a job first needs it (src/matrix/library.h says why), so only its header is used here. Its
# place at build time is remembered for installations that the dynamic loader does not search, such as conda's.
target_link_libraries(bitmill_dependencies INTERFACE ${CMAKE_DL_LIBS})

if(NOT APPLE)
  pkg_check_modules(OPENBLAS REQUIRED openblas)
  find_library(BITMILL_OPENBLAS NAMES libopenblas.so.0 openblas HINTS ${OPENBLAS_LIBRARY_DIRS} REQUIRED
    DOC "OpenBLAS, loaded at run time")
  target_include_directories(bitmill_dependencies SYSTEM INTERFACE ${OPENBLAS_INCLUDE_DIRS})
  set_source_files_properties(src/matrix/blas.c PROPERTIES COMPILE_DEFINITIONS BM_OPENBLAS="${BITMILL_OPENBLAS}")
endif()

# No other build has to give its bits.
set_source_files_properties(src/matrix/halves.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
