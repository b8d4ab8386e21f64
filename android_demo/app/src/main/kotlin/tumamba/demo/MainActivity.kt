package tumamba.demo

import android.Manifest.permission.CAMERA
import android.content.Intent
import android.content.pm.PackageManager
import android.net.Uri
import android.os.Bundle
import android.provider.Settings
import android.view.View
import android.widget.Button
import android.widget.TextView
import androidx.activity.ComponentActivity
import androidx.activity.result.PickVisualMediaRequest
import androidx.activity.result.contract.ActivityResultContracts.CreateDocument
import androidx.activity.result.contract.ActivityResultContracts.PickVisualMedia
import androidx.activity.result.contract.ActivityResultContracts.RequestPermission
import androidx.activity.viewModels
import androidx.lifecycle.Lifecycle
import androidx.lifecycle.lifecycleScope
import androidx.lifecycle.repeatOnLifecycle
import kotlinx.coroutines.flow.collectLatest
import kotlinx.coroutines.launch

class MainActivity : ComponentActivity() {
    private val viewModel: MainViewModel by viewModels()
    private lateinit var camera: LiveCamera
    private lateinit var outlineView: OutlineView
    private lateinit var statusView: TextView

    // The result needs no callback: the activity resumes afterwards and renders the screen again.
    private val permissionLauncher = registerForActivityResult(RequestPermission()) {}
    private val photoLauncher = registerForActivityResult(PickVisualMedia()) { it?.let(viewModel::showPhoto) }
    private val saveLauncher =
        registerForActivityResult(CreateDocument("image/png")) { it?.let(viewModel::saveCutOut) }

    private val hasCameraPermission
        get() = checkSelfPermission(CAMERA) == PackageManager.PERMISSION_GRANTED

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        setContentView(R.layout.main)
        outlineView = findViewById(R.id.outline)
        statusView = findViewById(R.id.status)
        camera = LiveCamera(this, findViewById(R.id.preview), outlineView, viewModel.predictor) { statusView.text = it }

        findButton(R.id.allow).setOnClickListener { requestCameraPermission() }
        findButton(R.id.camera).setOnClickListener { viewModel.showCamera() }
        findButton(R.id.pick).setOnClickListener {
            photoLauncher.launch(PickVisualMediaRequest(PickVisualMedia.ImageOnly))
        }
        findButton(R.id.save).setOnClickListener { saveLauncher.launch("cutout.png") }
        findButton(R.id.benchmark).setOnClickListener { startActivity(Intent(this, BenchmarkActivity::class.java)) }

        if (savedInstanceState == null && !hasCameraPermission) permissionLauncher.launch(CAMERA)
        lifecycleScope.launch {
            repeatOnLifecycle(Lifecycle.State.RESUMED) { viewModel.screen.collectLatest { renderScreen(it) } }
        }
    }

    private suspend fun renderScreen(screen: Screen) {
        val isLive = screen is Screen.Live
        findButton(R.id.allow).visibility = if (isLive && !hasCameraPermission) View.VISIBLE else View.GONE
        findButton(R.id.camera).setText(if (isLive) R.string.switch_camera else R.string.live_view)
        findButton(R.id.save).isEnabled = screen is Screen.Photo && screen.hasCutOut
        outlineView.keepScreenOn = isLive
        outlineView.clear()
        if (!isLive) camera.stop()
        when (screen) {
            is Screen.Live -> {
                statusView.setText(if (hasCameraPermission) R.string.loading else R.string.no_permission)
                if (hasCameraPermission) camera.start(screen.usesFrontCamera)
            }
            is Screen.Photo -> {
                statusView.text = screen.status
                outlineView.showPhoto(screen.bitmap, screen.prediction)
            }
            is Screen.Message -> statusView.text = screen.text
        }
    }

    /** After a second denial Android shows no dialog, and only Settings can grant the permission. */
    private fun requestCameraPermission() {
        if (shouldShowRequestPermissionRationale(CAMERA)) {
            permissionLauncher.launch(CAMERA)
        } else {
            startActivity(Intent(Settings.ACTION_APPLICATION_DETAILS_SETTINGS, Uri.parse("package:$packageName")))
        }
    }

    private fun findButton(id: Int): Button = findViewById(id)
}
