// Segments raw RGB frames from standard input with OpenVINO, and writes a byte for each pixel's class.
//
//   dgseg export MODEL --output mask --out model.onnx
//   cmake -S examples -B build -DOpenVINO_DIR=PATH/openvino/cmake && cmake --build build
//   ffmpeg -i drive.mp4 -s 1280x720 -f rawvideo -pix_fmt rgb24 - | build/segment model.onnx 1280 720 > masks.raw
#include <cstdio>
#include <exception>
#include <openvino/runtime/core.hpp>
#include <string>

int main(int count, char** arguments) try {
    if (count != 4) {
        std::fputs("usage: segment MODEL.onnx WIDTH HEIGHT < frames > masks\n", stderr);
        return 2;
    }
    const ov::Shape shape{1, std::stoul(arguments[3]), std::stoul(arguments[2]), 3};

    ov::Core core;
    auto model = core.read_model(arguments[1]);
    model->reshape(shape);  // a graph for one size is faster
    // By default, OpenVINO computes in bf16 or fp16 on processors that have it.
    const auto precision = ov::hint::inference_precision(ov::element::f32);
    auto request = core.compile_model(model, "CPU", precision).create_infer_request();

    auto frame = request.get_tensor("frames");
    while (std::fread(frame.data(), frame.get_byte_size(), 1, stdin) == 1) {
        request.infer();
        const auto mask = request.get_tensor("mask");
        if (std::fwrite(mask.data(), mask.get_byte_size(), 1, stdout) != 1 || std::fflush(stdout)) return 1;
    }
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
