# The BLAS is loaded when a job first needs it (src/matrix/blas.c), so it is not linked. Its place at build time is
# remembered for installations that the dynamic loader does not search, such as conda's.
target_link_libraries(bitmill_dependencies INTERFACE ${CMAKE_DL_LIBS})

if(NOT APPLE)
  find_library(BITMILL_OPENBLAS NAMES libopenblas.so.0 openblas DOC "OpenBLAS, loaded at run time")
  if(BITMILL_OPENBLAS)
    set_source_files_properties(src/matrix/blas.c PROPERTIES COMPILE_DEFINITIONS BM_OPENBLAS="${BITMILL_OPENBLAS}")
  else()
    message(WARNING "OpenBLAS was not found. Jobs with a forward pass will need it at run time.")
  endif()
endif()
