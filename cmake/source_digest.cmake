# Writes source_digest.cpp, which holds a hash of every source file under ROOT.
file(GLOB_RECURSE sources ${ROOT}/*.h ${ROOT}/*.cpp)
set(digest "")
foreach(source IN LISTS sources)
  file(SHA256 ${source} part)
  string(SHA256 digest "${digest}${part}")
endforeach()
file(WRITE source_digest.cpp "namespace treadle {\nconst char* source_digest() { return \"${digest}\"; }\n}\n")
