// One thread finds the largest value of one window, clipped to the image. A NaN wins, as in torch.
__global__ void max_pool(const float* image, float* output, int n, int height, int width,
                         int kernel_h, int kernel_w, int pad_h, int pad_w, int stride_h, int stride_w,
                         int out_h, int out_w) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    int ow = i % out_w;
    int oh = i / out_w % out_h;
    int plane = i / out_w / out_h;
    int top = oh * stride_h - pad_h;
    int left = ow * stride_w - pad_w;
    int bottom = min(top + kernel_h, height);
    int right = min(left + kernel_w, width);
    const float* in = image + plane * height * width;
    float largest = __int_as_float(0xff800000);  // minus infinity
    for (int h = max(top, 0); h < bottom; ++h) {
      for (int w = max(left, 0); w < right; ++w) {
        float value = in[h * width + w];
        if (value > largest || isnan(value)) largest = value;
      }
    }
    output[i] = largest;
  }
}
