# Run by cpack on the staged files. Debian's zsh searches site-functions only under /usr/local.
set(zsh "${CPACK_TEMPORARY_DIRECTORY}/usr/share/zsh")
if(EXISTS "${zsh}/site-functions")
  file(RENAME "${zsh}/site-functions" "${zsh}/vendor-completions")
endif()
