package tumamba.demo

import android.graphics.Matrix
import android.util.Log
import androidx.activity.ComponentActivity
import androidx.camera.core.CameraSelector
import androidx.camera.core.ImageAnalysis
import androidx.camera.core.ImageProxy
import androidx.camera.lifecycle.ProcessCameraProvider
import androidx.camera.lifecycle.awaitInstance
import androidx.camera.view.CameraController
import androidx.camera.view.LifecycleCameraController
import androidx.camera.view.PreviewView
import kotlinx.coroutines.CancellationException
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.asExecutor
import tumamba.core.MovingAverage
import tumamba.core.Orientation
import tumamba.core.RgbaPixels
import tumamba.core.TumambaException
import tumamba.segmenter.ImagePredictor

/** Runs the model on the latest frame whenever it is idle. CameraX closes the camera in the background. */
class LiveCamera(
    private val activity: ComponentActivity,
    private val previewView: PreviewView,
    private val outlineView: OutlineView,
    private val predictor: ImagePredictor,
    private val showStatus: (String) -> Unit,
) {
    private val controller = LifecycleCameraController(activity)
    private val meanLatencyMs = MovingAverage(15)
    private var isRunning = false

    init {
        controller.setEnabledUseCases(CameraController.IMAGE_ANALYSIS)
        controller.imageAnalysisOutputImageFormat = ImageAnalysis.OUTPUT_IMAGE_FORMAT_RGBA_8888
        controller.setImageAnalysisAnalyzer(Dispatchers.IO.asExecutor()) { frame -> frame.use(::analyzeFrame) }
        previewView.scaleType = PreviewView.ScaleType.FIT_CENTER
        previewView.controller = controller
    }

    suspend fun start(usesFrontCamera: Boolean) {
        val cameras = listOf(CameraSelector.DEFAULT_FRONT_CAMERA, CameraSelector.DEFAULT_BACK_CAMERA)
        try {
            val provider = ProcessCameraProvider.awaitInstance(activity)
            controller.cameraSelector =
                (if (usesFrontCamera) cameras else cameras.asReversed()).first { provider.hasCamera(it) }
            controller.bindToLifecycle(activity)
            isRunning = true
        } catch (cancelled: CancellationException) {
            throw cancelled
        } catch (error: Exception) {
            Log.w("tumamba", "The camera did not start", error)
            showStatus(activity.getString(R.string.no_camera))
        }
    }

    fun stop() {
        isRunning = false
        controller.unbind()
    }

    private fun analyzeFrame(frame: ImageProxy) {
        val plane = frame.planes[0]
        val pixels = RgbaPixels(plane.buffer, frame.width, frame.height, plane.rowStride)
        val orientation = Orientation.fromRotation(frame.imageInfo.rotationDegrees)
        try {
            val (prediction, latencyMs) = predictor.measurePrediction { predict(pixels, orientation) }
            val status = activity.formatStatus(prediction, meanLatencyMs.add(latencyMs), predictor)

            // Upright image to buffer to sensor to view. The last transform includes the front camera's mirroring.
            val imageToView = Matrix()
            imageToView.setValues(orientation.createUprightToStoredMatrix(frame.width, frame.height))
            imageToView.postConcat(Matrix().also { frame.imageInfo.sensorToBufferTransformMatrix.invert(it) })
            postIfRunning {
                showStatus(status)
                previewView.sensorToViewTransform?.let { sensorToView ->
                    imageToView.postConcat(sensorToView)
                    outlineView.showFrame(prediction, imageToView)
                }
            }
        } catch (error: TumambaException) {
            postIfRunning { showStatus(activity.getString(R.string.error, error.message)) }
        }
    }

    /** A frame can finish after a photo has replaced the live view. */
    private fun postIfRunning(action: () -> Unit) = activity.runOnUiThread { if (isRunning) action() }
}
