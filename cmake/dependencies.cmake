# System libraries, gathered in one target. scripts/setup installs them.
find_package(Threads REQUIRED)
find_package(Iconv REQUIRED) # part of glibc, and of macOS
find_package(PkgConfig REQUIRED)
set(system_modules json-c>=0.15 libpcre2-8 libutf8proc libxxhash)
if(NOT APPLE) # which has SHA-256 of its own
  list(APPEND system_modules libcrypto)
endif()
pkg_check_modules(SYSTEM_LIBRARIES REQUIRED IMPORTED_TARGET ${system_modules})

add_library(bitmill_dependencies INTERFACE)
target_link_libraries(bitmill_dependencies INTERFACE PkgConfig::SYSTEM_LIBRARIES Iconv::Iconv Threads::Threads m)
