# A project that uses an installed bitmill: cmake -S examples -B build-examples
cmake_minimum_required(VERSION 3.20)
project(bitmill_examples LANGUAGES C)

find_package(bitmill REQUIRED COMPONENTS static)

add_executable(quantize quantize.c)
target_link_libraries(quantize PRIVATE bitmill::bitmill)

add_executable(quantize_static quantize.c)
target_link_libraries(quantize_static PRIVATE bitmill::static)
