# Each test_*.c is one cmocka program, and each *_tool.c a program that Python tests drive. Both may use the library's
# internal headers.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB programs CONFIGURE_DEPENDS test_*.c *_tool.c)
foreach(path IN LISTS programs)
  get_filename_component(name "${path}" NAME_WE)
  add_executable(${name} "${path}")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE bitmill bitmill_dependencies PkgConfig::CMOCKA)
  if(name MATCHES "^test_")
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()
target_sources(stepping_tool PRIVATE $<TARGET_OBJECTS:bitmill_command>)
target_link_libraries(stepping_tool PRIVATE m)
add_dependencies(stepping_tool bitmill_command)

include(${PROJECT_SOURCE_DIR}/tests/kernels/kernels.cmake OPTIONAL)

# A benchmark compiles this itself. It is listed here for clang-tidy.
add_library(slow_disk OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/slow_disk.c)
