cmake_minimum_required(VERSION 3.16)
project(segment CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(OpenVINO REQUIRED COMPONENTS Runtime)
add_executable(segment segment.cpp)
target_link_libraries(segment openvino::runtime)
