# A project that uses an installed bitmill: cmake -S examples -B build-examples
cmake_minimum_required(VERSION 3.20)
project(bitmill_examples LANGUAGES C)

find_package(bitmill REQUIRED)

add_executable(quantize quantize.c)
target_link_libraries(quantize PRIVATE bitmill::bitmill)

# This one needs the development files of json-c, PCRE2, utf8proc and xxHash, so it is built only when named.
add_executable(quantize_static EXCLUDE_FROM_ALL quantize.c)
target_link_libraries(quantize_static PRIVATE bitmill::static)
