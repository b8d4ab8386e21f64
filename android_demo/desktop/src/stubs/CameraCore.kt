package androidx.camera.core

import android.graphics.Matrix
import java.nio.ByteBuffer

enum class CameraSelector {
    DEFAULT_FRONT_CAMERA,
    DEFAULT_BACK_CAMERA,
}

object ImageAnalysis {
    const val OUTPUT_IMAGE_FORMAT_RGBA_8888 = 2
}

interface ImageInfo {
    val rotationDegrees: Int
    val sensorToBufferTransformMatrix: Matrix
}

interface ImageProxy : AutoCloseable {
    val width: Int
    val height: Int
    val imageInfo: ImageInfo
    val planes: Array<PlaneProxy>

    interface PlaneProxy {
        val buffer: ByteBuffer
        val rowStride: Int
    }
}
