// The transpose of im2col. One thread gathers every copy of one pixel, so it needs no atomics.
__global__ void col2im(const float* columns, float* image, int n, int height, int width,
                       int kernel_h, int kernel_w, int pad_h, int pad_w, int stride_h, int stride_w,
                       int dilation_h, int dilation_w, int out_h, int out_w) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    int w = i % width + pad_w;
    int h = i / width % height + pad_h;
    int plane = i / width / height;
    int reach_h = (kernel_h - 1) * dilation_h + 1;
    int reach_w = (kernel_w - 1) * dilation_w + 1;
    int first_h = h < reach_h ? 0 : (h - reach_h) / stride_h + 1;
    int first_w = w < reach_w ? 0 : (w - reach_w) / stride_w + 1;
    int end_h = min(h / stride_h + 1, out_h);
    int end_w = min(w / stride_w + 1, out_w);
    float sum = 0.0f;
    for (int oh = first_h; oh < end_h; ++oh) {
      for (int ow = first_w; ow < end_w; ++ow) {
        int r = h - oh * stride_h;
        int s = w - ow * stride_w;
        if (r % dilation_h == 0 && s % dilation_w == 0) {
          int row = (plane * kernel_h + r / dilation_h) * kernel_w + s / dilation_w;
          sum += columns[(row * out_h + oh) * out_w + ow];
        }
      }
    }
    image[i] = sum;
  }
}
