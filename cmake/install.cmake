# The shared library, and what `cmake --install`, the .deb and the wheel hold.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The soname's number never changes: a program built against one release runs with every later one.
add_library(bitmill_shared SHARED $<TARGET_OBJECTS:bitmill>)
target_link_libraries(bitmill_shared PRIVATE bitmill_dependencies)
target_include_directories(bitmill_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(bitmill_shared PROPERTIES OUTPUT_NAME bitmill EXPORT_NAME bitmill LINKER_LANGUAGE C)
if(NOT APPLE) # only the public names, whatever a compiler or a static library would add
  target_link_options(bitmill_shared PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
endif()

# System libraries outside the loader's path, as Homebrew's and conda's are, stay findable. What is built has the run path
# that it is installed with, or CMake would pad it with empty entries, which the loader takes for the working folder.
set(run_path INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(bitmill_shared bitmill_command PROPERTIES ${run_path})

if(SKBUILD)
  set(data "${SKBUILD_DATA_DIR}/share")
  set_target_properties(bitmill_shared PROPERTIES SUFFIX .so)
  install(TARGETS bitmill_shared DESTINATION bitmill)
  install(TARGETS bitmill_command DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  set(data "${CMAKE_INSTALL_DATAROOTDIR}")
  set(package "${CMAKE_INSTALL_LIBDIR}/cmake/bitmill")
  set_target_properties(bitmill_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
  install(TARGETS bitmill_command bitmill)
  install(TARGETS bitmill_shared EXPORT bitmill-targets)
  install(FILES include/bitmill.h TYPE INCLUDE)
  install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DOCDIR}" RENAME copyright)
  install(DIRECTORY docs examples DESTINATION "${CMAKE_INSTALL_DOCDIR}")

  # Both descriptions find the files from their own place, so an installation can be moved.
  # They give our dependencies as flags: as Requires.private, even the shared library's users would need their .pc files.
  list(TRANSFORM CMAKE_DL_LIBS PREPEND -l OUTPUT_VARIABLE loader_flags)
  set(static_flags ${SYSTEM_LIBRARIES_STATIC_LDFLAGS} -pthread -lm ${loader_flags})
  if(NOT Iconv_IS_BUILT_IN)
    list(APPEND static_flags -liconv)
  endif()
  list(JOIN static_flags " " spaced_static_flags)
  file(RELATIVE_PATH library_to_headers "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
  configure_file(cmake/bitmill.pc.in bitmill.pc @ONLY)
  configure_file(cmake/bitmill-config.cmake.in package/bitmill-config.cmake @ONLY)
  write_basic_package_version_file(package/bitmill-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(FILES "${PROJECT_BINARY_DIR}/bitmill.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
  install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${package}")
  install(EXPORT bitmill-targets NAMESPACE bitmill:: DESTINATION "${package}")
  include(cmake/debian.cmake)
endif()

# For a library that is loaded at run time. The command and the shared library seek it beside themselves, and the command
# also in the folder of libraries.
function(bitmill_install_module target)
  if(SKBUILD)
    install(TARGETS ${target} DESTINATION bitmill)
    install(TARGETS ${target} DESTINATION "${SKBUILD_DATA_DIR}/lib")
    set(command_to_libraries ../lib)
  else()
    install(TARGETS ${target} DESTINATION "${CMAKE_INSTALL_LIBDIR}")
    file(RELATIVE_PATH command_to_libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  endif()
  set_target_properties(bitmill_command PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/${command_to_libraries}")
  set_target_properties(bitmill_shared PROPERTIES INSTALL_RPATH $ORIGIN)
  set_target_properties(${target} PROPERTIES ${run_path})
endfunction()

# The manual and the completions are written by a program that reads the command's own tables.
if(NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR)
  file(GLOB describe_sources CONFIGURE_DEPENDS cli/describe/*.c)
  add_executable(bitmill_describe ${describe_sources} cli/commands.c cli/help.c)
  target_link_libraries(bitmill_describe PRIVATE bitmill)
  set(kinds manual bash zsh fish)
  set(files man/man1/bitmill.1 bash-completion/completions/bitmill.bash zsh/site-functions/_bitmill
      fish/vendor_completions.d/bitmill.fish)
  foreach(kind file IN ZIP_LISTS kinds files)
    get_filename_component(folder "${PROJECT_BINARY_DIR}/share/${file}" DIRECTORY)
    file(MAKE_DIRECTORY "${folder}")
    add_custom_command(OUTPUT share/${file} COMMAND bitmill_describe ${kind} share/${file} DEPENDS bitmill_describe)
  endforeach()
  list(TRANSFORM files PREPEND share/)
  add_custom_target(bitmill_descriptions ALL DEPENDS ${files})
  install(DIRECTORY "${PROJECT_BINARY_DIR}/share/" DESTINATION "${data}")
endif()
