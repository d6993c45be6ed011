# libcurl is loaded when a job first needs it (src/store/hub/libcurl.h says why), so only its headers are used here. Its
# place at build time is remembered for installations that the dynamic loader does not search.
find_package(CURL REQUIRED)
find_library(BITMILL_CURL NAMES libcurl.so.4 curl DOC "libcurl, loaded at run time")
target_include_directories(bitmill_dependencies SYSTEM INTERFACE ${CURL_INCLUDE_DIRS})
target_link_libraries(bitmill_dependencies INTERFACE ${CMAKE_DL_LIBS})
set_source_files_properties(src/store/hub/libcurl.c PROPERTIES COMPILE_DEFINITIONS BM_CURL_PATH="${BITMILL_CURL}")
