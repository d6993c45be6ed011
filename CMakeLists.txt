cmake_minimum_required(VERSION 3.20)

file(STRINGS include/bitmill.h version_line REGEX "#define BITMILL_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(bitmill VERSION ${version} LANGUAGES C)

option(BITMILL_CUDA "Also build the back end for --device cuda (needs the CUDA toolkit)" OFF)
option(BITMILL_MPI "Also build the transport by which ranks share tuned rounding (needs MPI)" OFF)
option(BITMILL_TESTS "Build the unit tests (needs cmocka)" OFF)
option(BITMILL_WERROR "Treat warnings as errors" OFF)
option(BITMILL_FUZZ "Also build the fuzzer (needs clang with libFuzzer, and BITMILL_SANITIZE)" OFF)
set(BITMILL_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/kernels.cmake)
include(cmake/matrix.cmake)
include(cmake/hub.cmake)
include(cmake/embed.cmake)
include(cmake/families.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(cuda|mpi)/[^/]*$")
file(GLOB family_files CONFIGURE_DEPENDS families/*.json)
bitmill_outline_families(outlines.json ${family_files})
bitmill_embed(BM_FAMILY_FILES families.c ${CMAKE_CURRENT_BINARY_DIR}/outlines.json ${family_files})
set(page_files page.html page.css parts.js maps.js charts.js sections.js experts.js matrices.js start.js)
list(TRANSFORM page_files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/src/report/page/)
bitmill_embed(BM_PAGE_FILES page_files.c ${page_files})

add_library(bitmill STATIC ${library_sources} ${CMAKE_CURRENT_BINARY_DIR}/families.c
                           ${CMAKE_CURRENT_BINARY_DIR}/page_files.c)
target_include_directories(bitmill PUBLIC include PRIVATE src)
target_link_libraries(bitmill PRIVATE bitmill_dependencies)

file(GLOB command_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(bitmill_command ${command_sources})
set_target_properties(bitmill_command PROPERTIES OUTPUT_NAME bitmill)
target_link_libraries(bitmill_command PRIVATE bitmill m)

include(cmake/install.cmake)
if(BITMILL_CUDA)
  include(cmake/cuda.cmake)
endif()
if(BITMILL_MPI)
  include(cmake/mpi.cmake)
endif()

if(BITMILL_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_library(bitmill_example OBJECT examples/quantize.c) # for the warnings and the linter
  target_link_libraries(bitmill_example PRIVATE bitmill)
endif()
