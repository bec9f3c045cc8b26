// One thread copies one window of one plane into a column. A batch is just more planes.
__global__ void im2col(const float* image, float* columns, int n, int height, int width,
                       int kernel_h, int kernel_w, int pad_h, int pad_w, int stride_h, int stride_w,
                       int dilation_h, int dilation_w, int out_h, int out_w) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    int ow = i % out_w;
    int oh = i / out_w % out_h;
    int plane = i / out_w / out_h;
    int top = oh * stride_h - pad_h;
    int left = ow * stride_w - pad_w;
    const float* in = image + (plane * height + top) * width + left;
    float* out = columns + (plane * kernel_h * kernel_w * out_h + oh) * out_w + ow;
    for (int r = 0; r < kernel_h; ++r) {
      for (int s = 0; s < kernel_w; ++s) {
        int h = top + r * dilation_h;
        int w = left + s * dilation_w;
        bool inside = h >= 0 && w >= 0 && h < height && w < width;
        *out = inside ? in[r * dilation_h * width + s * dilation_w] : 0.0f;
        out += out_h * out_w;
      }
    }
  }
}
