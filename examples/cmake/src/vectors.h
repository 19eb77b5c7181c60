#pragma once

float dot(const float *x, const float *y, int count);
void scale(float *x, float factor, int count);
