# Each test_*.c is one cmocka program, which may use the library's internal headers.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB unit_tests CONFIGURE_DEPENDS test_*.c)
foreach(path IN LISTS unit_tests)
  get_filename_component(name "${path}" NAME_WE)
  add_executable(${name} "${path}")
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE bitmill bitmill_dependencies PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

include(${PROJECT_SOURCE_DIR}/tests/kernels/kernels.cmake OPTIONAL)
