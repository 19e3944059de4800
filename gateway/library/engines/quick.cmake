# Shortens llama.cpp's build without slowing the code that runs for each token or image.
#
# ggml keeps its -O3. The rest is mostly instances of the same C++ templates, compiled again for each file.
# So files are joined, and those that run once for a request, or once in all, are optimised less.
include_guard(GLOBAL)

# Compiles the target's files whose names match at that level. They are joined only in the pinned source,
# since in another their private names might clash.
function(gateway_group target level pattern)
  if(NOT TARGET ${target})
    return()
  endif()
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(files ${target} SOURCES)
  list(FILTER files INCLUDE REGEX "(^|/)(${pattern})\\.cpp$")
  list(TRANSFORM files PREPEND "${folder}/" REGEX "^[^/]")
  if(GATEWAY_PINNED AND files)
    set_source_files_properties(${files} TARGET_DIRECTORY ${target} PROPERTIES HEADER_FILE_ONLY ON)
    list(TRANSFORM files REPLACE "(.+)" "#include \"\\1\"\n")
    string(JOIN "" includes ${files})
    string(MAKE_C_IDENTIFIER "${target}-${pattern}" name)
    set(files "${CMAKE_BINARY_DIR}/joined/${name}.cpp")
    file(CONFIGURE OUTPUT "${files}" CONTENT "${includes}" @ONLY)
    target_sources(${target} PRIVATE "${files}")
    set_source_files_properties("${files}" TARGET_DIRECTORY ${target} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  elseif(level STREQUAL -O0)
    return()  # the linker keeps the first copy of a template, so this code must be linked last
  endif()
  set_property(SOURCE ${files} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS ${level})
endfunction()

function(gateway_level level)
  foreach(target ${ARGN})
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE ${level})
      if(CMAKE_SYSTEM_NAME STREQUAL Linux)
        # Or a library would call a less optimised copy of a template in the one that was loaded first.
        target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
      endif()
    endif()
  endforeach()
endfunction()

function(gateway_quicken)
  gateway_level(-O2 llama)
  gateway_level(-O1 llama-common mtmd server-context llama-server-impl cpp-httplib)

  gateway_group(llama -O2 "llama-(kv-cache|memory)[a-z0-9-]*")
  gateway_group(llama -O1 "llama-(adapter|arch|chat|model-loader|model-saver|quant)")
  gateway_group(llama -O0 "unicode-data")

  gateway_group(llama-common -O3 "ngram-[a-z]*|reasoning-budget|sampling|speculative")
  gateway_group(llama-common -O2 "peg-parser|trie|unicode")
  gateway_group(llama-common -O1 "parsers/.*")
  gateway_group(llama-common -O1 "chat|chat-(auto|diff|peg)-.*")
  gateway_group(llama-common -O1 "jinja/.*")
  gateway_group(llama-common -O1 "console|debug|download|file-lock|fit|hf-cache|imatrix-loader|preset|subproc")
  gateway_group(llama-common -O0 "arg")

  gateway_group(mtmd -O3 "mtmd-image")
  gateway_group(mtmd -O3 "mtmd-audio")
  gateway_group(mtmd -O2 "mtmd-helper")

  gateway_group(server-context -O1 "server-(chat|common|decision|queue|schema|slot-sched|stream|task)")
  gateway_group(server-context -O1 "server-(mcp|realtime|tools)")
  gateway_group(llama-server-impl -O1 "server|server-(connect|http|models|models-sched)")
endfunction()

if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
  cmake_language(DEFER CALL gateway_quicken)
endif()
