# libcurl and libcrypto are loaded when a job first needs them (src/store/hub/libraries.c), so only their headers are
# used here. Their places at build time are remembered for installations that the dynamic loader does not search.
find_package(CURL REQUIRED)
find_library(BITMILL_CURL NAMES libcurl.so.4 curl DOC "libcurl, loaded at run time")
target_include_directories(bitmill_dependencies SYSTEM INTERFACE ${CURL_INCLUDE_DIRS})
target_link_libraries(bitmill_dependencies INTERFACE ${CMAKE_DL_LIBS})

if(NOT APPLE)
  find_package(OpenSSL REQUIRED COMPONENTS Crypto)
  find_library(BITMILL_CRYPTO NAMES libcrypto.so.3 crypto DOC "libcrypto, loaded at run time")
  target_include_directories(bitmill_dependencies SYSTEM INTERFACE ${OPENSSL_INCLUDE_DIR})
endif()

set_source_files_properties(src/store/hub/libraries.c PROPERTIES
  COMPILE_DEFINITIONS "BM_CURL_PATH=\"${BITMILL_CURL}\";BM_CRYPTO_PATH=\"${BITMILL_CRYPTO}\"")
