// Convolution with no column buffer. One thread computes one output.
__global__ void direct(const float* image, const float* weight, float* output, int channels, int filters,
                       int n, int height, int width,
                       int kernel_h, int kernel_w, int pad_h, int pad_w, int stride_h, int stride_w,
                       int dilation_h, int dilation_w, int out_h, int out_w) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    int ow = i % out_w;
    int oh = i / out_w % out_h;
    int filter = i / out_w / out_h % filters;
    int sample = i / out_w / out_h / filters;
    const float* in = image + sample * channels * height * width;
    const float* tap = weight + filter * channels * kernel_h * kernel_w;
    float sum = 0.0f;
    for (int c = 0; c < channels; ++c) {
      for (int r = 0; r < kernel_h; ++r) {
        for (int s = 0; s < kernel_w; ++s) {
          int h = oh * stride_h - pad_h + r * dilation_h;
          int w = ow * stride_w - pad_w + s * dilation_w;
          if (h >= 0 && w >= 0 && h < height && w < width) {
            sum += *tap * in[(c * height + h) * width + w];
          }
          ++tap;
        }
      }
    }
    output[i] = sum;
  }
}
