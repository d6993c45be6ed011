# System libraries, gathered in one target. scripts/setup installs them.
find_package(Threads REQUIRED)
find_package(Iconv REQUIRED) # part of glibc, and of macOS
find_package(PkgConfig REQUIRED)
pkg_check_modules(SYSTEM_LIBRARIES REQUIRED IMPORTED_TARGET json-c>=0.15 libpcre2-8 libutf8proc libxxhash)

add_library(bitmill_dependencies INTERFACE)
target_link_libraries(bitmill_dependencies INTERFACE PkgConfig::SYSTEM_LIBRARIES Iconv::Iconv Threads::Threads m)
