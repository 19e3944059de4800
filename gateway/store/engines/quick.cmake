# Shortens llama.cpp's build by optimising less where little time is spent. ggml keeps its -O3.
include_guard(GLOBAL)

function(gateway_optimise_less)
  foreach(target llama llama-common mtmd server-context llama-server-impl cpp-httplib)
    if(TARGET ${target})
      target_compile_options(${target} PRIVATE -O2)
    endif()
  endforeach()
endfunction()

if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
  cmake_language(DEFER CALL gateway_optimise_less)
endif()
