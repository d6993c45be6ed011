# `cpack` in the build folder makes a .deb for the distribution that it runs on.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The bitmill project" CACHE STRING "The .deb's maintainer")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "quantize model checkpoints for serving runtimes")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The bitmill command, its library and its header.")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
# These are loaded at run time, so dpkg-shlibdeps cannot see them.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, libcurl4, libopenblas0, libssl3 | libssl1.1")
set(CPACK_STRIP_FILES ON)
include(CPack)
